"""The connection between processes, which tells a busy process from a lost one.

Gloo has one timeout and no keepalive, so a timeout that allows for the leader's longest work would also sit
out a dropped link. Here every exchange begins with a roll call, which a thread answers with "busy" while its
process computes. The timeout then has to cover only the time between two answers.
"""

import contextlib
import datetime
import importlib
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from privorl.errors import PrivorlError
from privorl.runtime.progress import say

HEARTBEAT_SECONDS = 5.0
# A process that dies is noticed at once, and one that falls silent or never joins after this long.
TIMEOUT = datetime.timedelta(seconds=150)
BUSY = 0
LOST = (
    "Lost contact with another process: it has stopped, and only its own output says why, or the network has "
    "failed. Once that is mended, run the command again everywhere. A run that has begun continues with "
    "--resume, at no new charge."
)


class Link:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group: dist.ProcessGroup | None = group
        self._size = group.size()
        self._lock, self._closed, self._lost = threading.Lock(), threading.Event(), False
        self._heartbeat = threading.Thread(target=self._answer_while_busy, daemon=True)
        self._heartbeat.start()

    @contextlib.contextmanager
    def turn(self, number: int = 1) -> Iterator[list[int]]:
        """Waits, however long, until all processes are here, and gives each one's positive `number`.

        Collective calls on `group` belong inside.
        """
        with self._talking():
            while BUSY in (numbers := self._roll_call(number)):
                pass
            yield numbers

    def close(self) -> None:
        self._closed.set()
        self._heartbeat.join()
        dist.destroy_process_group(self.group)
        # The sockets close with the last reference, which is how the others learn that we have left.
        self.group = None

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        with self._lock:
            if self._lost:
                raise PrivorlError(LOST)
            try:
                yield
            except RuntimeError as error:
                self._lost = True
                raise PrivorlError(LOST) from error

    def _roll_call(self, number: int) -> list[int]:
        answers = [torch.zeros(1, dtype=torch.long) for _ in range(self._size)]
        dist.all_gather(answers, torch.tensor([number]), group=self.group)
        return [int(answer) for answer in answers]

    def _answer_while_busy(self) -> None:
        try:
            while not self._closed.wait(HEARTBEAT_SECONDS):
                with self._talking():
                    if not self._closed.is_set():
                        self._roll_call(BUSY)
        except PrivorlError:
            if not self._closed.is_set():
                say("Lost contact with another process. This one stops once its present stage is done.")


@contextlib.contextmanager
def connect(backend: str) -> Iterator[Link]:
    """Joins the processes that the launcher names in the environment."""
    with contextlib.ExitStack() as opened:
        try:
            if not dist.is_initialized():
                # torch.optim imports this later on. Its default arguments would then hold on to the group,
                # whose threads can abort the process as Python exits. So it is imported first.
                importlib.import_module("torch.distributed.nn")
                dist.init_process_group(backend, timeout=TIMEOUT)
                opened.callback(dist.destroy_process_group)
            # A group of our own, so that the heartbeat never meets a calling program's messages.
            link = Link(dist.new_group(backend=backend, timeout=TIMEOUT))
        except (RuntimeError, ValueError) as error:
            raise PrivorlError(
                "Could not connect to the other processes. Check that all have started, that they can reach "
                "--master-addr and each other, and that GLOO_SOCKET_IFNAME names the network interface "
                f"between them. Nothing was charged. PyTorch says: {str(error).partition(chr(10))[0]}"
            ) from error
        opened.callback(link.close)
        yield link
        # Leaving before the others would look like a lost link to them. The work is done either way.
        with contextlib.suppress(PrivorlError), link.turn():
            pass

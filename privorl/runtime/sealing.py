"""Authenticated encryption of the sites' messages, under the secret that they share."""

import os
import struct
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from privorl.errors import InputError

VARIABLE = "PRIVORL_SITE_KEY"
SHORTEST_SECRET = 16
SALT_BYTES = 32


def site_secret() -> bytes:
    # A secret that was pasted or read from a file often ends in a line break.
    secret = os.getenv(VARIABLE, "").strip()
    if len(secret) < SHORTEST_SECRET:
        cause = f"has fewer than {SHORTEST_SECRET} characters" if secret else "is not set"
        raise InputError(
            f"--sites seals its messages with {VARIABLE}, which {cause}. Make a secret with "
            "`openssl rand -hex 32`, and set it at every site. Nothing was charged."
        )
    return os.fsencode(secret)


class Seal:
    """AES-256-GCM. A message opens only as what it was sealed as: its session, sender, number and topic.

    `salts` holds fresh random bytes from each site. So every start of a run, resumed or not, has a key of its
    own, under which no nonce repeats and nothing that was recorded earlier opens.
    """

    def __init__(self, secret: bytes, salts: Sequence[bytes]) -> None:
        # Scrypt makes it slow to guess a secret that a person chose.
        key = Scrypt(b"privorl sites" + b"".join(salts), length=32, n=2**15, r=8, p=1).derive(secret)
        self._cipher = AESGCM(key)
        self._sealed, self._opened = [0] * len(salts), [0] * len(salts)

    def seal(self, sender: int, topic: str, content: bytes) -> bytes:
        return self._cipher.encrypt(_next_nonce(self._sealed, sender), content, topic.encode())

    def open(self, sender: int, topic: str, message: bytes) -> bytes | None:
        """None unless this is the sender's next message, unchanged and on this topic."""
        try:
            return self._cipher.decrypt(_next_nonce(self._opened, sender), message, topic.encode())
        except InvalidTag:
            return None


def _next_nonce(counts: list[int], sender: int) -> bytes:
    counts[sender] += 1
    return struct.pack(">IQ", sender, counts[sender])

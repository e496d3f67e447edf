"""Makes Gymnasium environments. An id or a spec can name code to import, so it must be the owner's own."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from privorl.errors import InputError
from privorl.runtime.quiet import silenced

if TYPE_CHECKING:
    import gymnasium


def make_env(env: Any) -> "gymnasium.Env":
    """From an id, an EnvSpec's JSON or a factory. An environment is given back as it is."""
    import gymnasium as gym

    name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    try:
        with silenced():
            if isinstance(env, str) and env.lstrip().startswith("{"):
                spec = gym.envs.registration.EnvSpec.from_json(env)
                name = spec.id
                spec.kwargs.pop("render_mode", None)
                return gym.make(spec, disable_env_checker=True)
            if isinstance(env, str):
                if env not in gym.registry and find_spec("gymnasium_robotics"):
                    import gymnasium_robotics  # noqa: F401 (registers its ids)
                return gym.make(env, disable_env_checker=True)
            made = env() if callable(env) and not isinstance(env, gym.Env) else env
    # An environment's constructor is other people's code, and may raise anything.
    except Exception as error:
        raise InputError(
            f'The environment "{name[:80]}" could not be made: {error} '
            "Pass --env with a registered Gymnasium id, or --env none to evaluate without a simulator."
        ) from error
    if not isinstance(made, gym.Env):
        raise InputError(
            f"env gives a {type(made).__name__}. Pass one Gymnasium environment, its factory or its id."
        )
    return made


def space_json(space: "gymnasium.Space") -> str:
    """As Minari stores it."""
    from minari.serialization import serialize_space

    try:
        return str(serialize_space(space))
    except NotImplementedError as error:
        raise InputError(f"The environment has a space that privorl cannot model ({error}).") from None


def spec_of(env: "gymnasium.Env") -> str | None:
    """The environment as text that another process can make it from, unless only this one knows it."""
    try:
        text = env.spec.to_json() if env.spec else None
    except (TypeError, ValueError):
        return None
    return None if text is None or '"__main__:' in text else text

"""The names that tools give to their arrays. A new tool's layout is an entry in `CONVENTIONS`.

Every name here is a regular expression. It has to match an array's whole name, in lower case and with "/" in
place of ".".
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

# The usual names of each role. The first that a file has is used.
NAMES = {
    "observations": "observations observation obs states state",
    "actions": "actions action acts act",
    "rewards": "rewards reward rews rew",
    "next_observations": "next_observations next_observation next_obs obs_next next_states? new_obs",
    "terminals": "terminals terminal terminations terminated terminateds is_terminal",
    # Either kind of end.
    "dones": "dones done dones_float",
    "timeouts": "timeouts timeout truncations truncated truncateds",
    # 0 on a termination.
    "masks": "",
    "episode_ids": "episode_ids episode_id episode_index episode traj_ids traj_id trajectory_id",
    "time": "",
    "starts": "episode_starts episode_start is_first",
    "ends": "episode_terminals episode_ends is_last",
    "lengths": "episode_lengths traj_lengths lengths",
    # 0 on a row that is only padding.
    "valid": "",
}
# Further names. They count only for a list of single values, as they may also mean something else.
WEAK_NAMES = {
    "timeouts": "(infos?/)?timelimit/truncated|is_truncated|truncation",
    "masks": "masks|discounts?|not_dones?",
    "episode_ids": "(eps?|episode|traj|trajectory|rollout)_?(id|idx|index)s?",
    "time": "t",
    "person": "persons?|people|(person|patient|subject|participant|user|customer|household)_?ids?",
}


@dataclass(frozen=True)
class Convention:
    """Where one tool departs from the usual names."""

    tool: str = ""
    # Data is this tool's if it has an array for each of `signs`, and none for `lacks`.
    signs: str = ""
    lacks: str = ""
    # Whether the tool writes only HDF5, so that other data with its signs is not its own.
    only_hdf5: bool = False
    # These replace the usual names of a role.
    names: Mapping[str, str] = field(default_factory=dict)
    # The roles whose rows hold what led to that row's observation. An episode's last row is then no step.
    shifted: tuple[str, ...] = ()
    # What else the tool writes. It is left unread, and raises no doubt. "@" starts an HDF5 attribute.
    others: str = ""
    # Where an HDF5 file has a group for each episode, as a shell pattern.
    episodes: str = ""
    # Whether the format says where an episode ends, so that flags before its last step end nothing.
    whole_episodes: bool = False
    # Whether the format fixes each array's role, so that no option or unread array can change one.
    fixed: bool = False


USUAL = Convention()
_NEXT = "next_(obs|state).*|obs_next.*|new_obs.*"
_DREAMER_EXTRAS = "image|physics|logprob|reset|log_.*"
_MINARI_EXTRAS = "@?(id|seed|total_steps|rewards_(max|min|mean|std|sum)|truncations)"

# The first entry whose signs the data shows is used.
CONVENTIONS = (
    Convention(
        "TorchRL",
        signs="next/(reward|done|terminated)",
        names={
            "rewards": "next/reward",
            "terminals": "next/terminated",
            "timeouts": "next/truncated",
            "dones": "next/done",
            "episode_ids": "collector/traj_ids traj_ids episode",
            "valid": "collector/mask mask",
        },
        # The flags at the top describe the state before the action.
        others="(next/)?(done|terminated|truncated|reward|is_init|step_count|index|(action|sample)_log_prob)",
    ),
    Convention(
        "SCOPE-RL",
        signs="done terminal pscore|step_per_trajectory",
        names={"timeouts": "terminal", "lengths": "step_per_trajectory"},
        others="size|n_(trajectories|actions)|(state|action)_(dim|keys|type|meaning)|behavior_policy|dataset_id",
    ),
    # Its terminal flags end trajectories, and only `masks` says whether the task ended.
    Convention(
        "OGBench",
        signs="terminals masks|valids",
        lacks="timeouts|dones|episode_terminals",
        names={"ends": "terminals", "valid": "valids"},
    ),
    Convention(
        "OGBench's download",
        signs="terminals qpos qvel",
        lacks="timeouts|dones|rewards?",
        names={"ends": "terminals"},
        shifted=("terminals",),
    ),
    # Here a time limit can set `discount` to 0.
    Convention(
        "Dreamer",
        signs="action reward is_first is_terminal",
        lacks=_NEXT,
        names={"masks": ""},
        shifted=("actions", "rewards"),
        others=f"discount|{_DREAMER_EXTRAS}",
    ),
    Convention(
        "Dreamer or ExORL",
        signs="action reward discount|is_first",
        lacks=_NEXT,
        shifted=("actions", "rewards"),
        others=_DREAMER_EXTRAS,
    ),
    Convention(
        "d3rlpy 1.0.0",
        signs="discrete_action terminals",
        lacks=f"version|{_NEXT}",
        only_hdf5=True,
        shifted=("rewards",),
    ),
    Convention("Stable-Baselines", signs="episode_starts episode_returns", others="episode_returns"),
    Convention("Minari's episodes", signs="id terminations truncations", others=_MINARI_EXTRAS),
)

# These are told by their files, and not by signs.
ROBOMIMIC = Convention(
    "robomimic",
    names={"terminals": "dones"},
    others="@(num_samples|model_file|ep_meta|camera_info)",
    episodes="data/demo_[0-9]*",
    whole_episodes=True,
)
MANISKILL = Convention(
    "ManiSkill",
    names={"observations": "obs env_states"},
    others="success|fail|env_states(/.*)?|env_init_state",
    episodes="traj_[0-9]*",
    whole_episodes=True,
)
LEROBOT = Convention(
    "LeRobot",
    names={
        "observations": "observation observations obs state states",
        "actions": "action actions",
        "rewards": "next/reward reward rewards",
        "terminals": "next/terminated terminated is_terminal",
        "timeouts": "next/truncated truncated",
        "dones": "next/done done",
        "episode_ids": "episode_index",
        "time": "frame_index",
    },
    # GR00T adds the annotations, which number tasks as `task_index` does.
    others="timestamp|index|task_index|next/success|annotation/human/(.*action.*|task.*|validity)",
)
MINARI = Convention(names={"timeouts": ""}, others=_MINARI_EXTRAS, whole_episodes=True, fixed=True)
PRIVORL = Convention(fixed=True)

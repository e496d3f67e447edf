"""The half of peer_mostlyai.py that runs in the peer's environment, where there is no privorl."""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import pandas as pd
from mostlyai import engine
from mostlyai.engine.domain import DifferentialPrivacyConfig
from opacus.accountants.utils import get_noise_multiplier

# The engine chooses its checkpoint on the other people, with no noise. Its default is 0.8.
TRAINED_ON = 0.9


def fit(
    workspace: Path, job: dict[str, Any], epsilon: float, table: pd.DataFrame, context: pd.DataFrame | None
) -> dict[str, Any]:
    """One model, with the noise at which its last epoch just stays within `epsilon`."""
    settings, person = job["settings"], job["person"]
    people = round(TRAINED_ON * table[person].nunique())
    batch, delta = min(settings["batch"], people), settings["delta"] / 2
    steps = settings["static_steps" if context is None else "steps"]
    epochs = max(1, round(steps / (people // batch)))
    protection = settings["protection_share"] * epsilon
    # The engine's own accountant, sampling rate and steps. Left alone, it only stops at max_epsilon.
    noise = get_noise_multiplier(
        target_epsilon=epsilon - protection,
        target_delta=delta,
        sample_rate=1 / math.ceil(people / batch),
        steps=epochs * (people // batch),
        accountant="rdp",
    )
    privacy = DifferentialPrivacyConfig(
        max_epsilon=epsilon,
        delta=delta,
        noise_multiplier=noise,
        max_grad_norm=settings["clip"],
        value_protection_epsilon=protection,
    )

    def types(frame: pd.DataFrame) -> dict[str, str]:
        return {name: "TABULAR_CATEGORICAL" for name in frame if name in job["categories"]}

    keys: dict[str, Any] = {"tgt_primary_key": person}
    if context is not None:
        keys = {"ctx_data": context, "ctx_encoding_types": types(context)}
        keys |= {"ctx_primary_key": person, "tgt_context_key": person}
    engine.split(
        table, tgt_encoding_types=types(table), trn_val_split=TRAINED_ON, workspace_dir=workspace, **keys
    )
    engine.analyze(differential_privacy=privacy, workspace_dir=workspace)
    engine.encode(workspace_dir=workspace)
    began = time.process_time()
    engine.train(
        model=f"MOSTLY_AI/{settings['model']}",
        # It stops at the first step past this.
        max_epochs=epochs - 1e-9,
        batch_size=batch,
        # Random orders of the columns are harder to learn, and only seeded generation needs them.
        enable_flexible_generation=False,
        differential_privacy=privacy,
        device="cpu",
        workspace_dir=workspace,
    )
    log = pd.read_csv(next(workspace.rglob("progress-messages.csv")))
    last, kept = log.iloc[-1], log[log.is_checkpoint == 1].iloc[-1]
    return {
        "epsilon": float(last.dp_eps),
        "of which value protection": protection,
        "delta": delta,
        "noise multiplier": round(noise, 3),
        "epochs": float(last.epoch),
        "epoch kept": float(kept.epoch),
        "CPU seconds of training": round(time.process_time() - began),
        "validation losses": log.val_loss.dropna().tolist(),
    }


def generate(workspace: Path, **options: Any) -> pd.DataFrame:
    engine.generate(
        rare_category_replacement_method="SAMPLE", device="cpu", workspace_dir=workspace, **options
    )
    return pd.read_parquet(workspace / "SyntheticData")


def main(folder: Path) -> None:
    job, real = json.loads((folder / "job.json").read_text()), pd.read_parquet(folder / "real.parquet")
    person, static, settings = job["person"], job["static"], job["settings"]
    subjects = real.drop_duplicates(person)[[person, *static]].reset_index(drop=True)
    drawn, models = pd.DataFrame(index=subjects.index), {}
    first = settings["eps"] * settings["static_share"] if static else 0
    if static:
        models["static"] = fit(folder / "static", job, first, subjects, None)
        drawn = generate(folder / "static", sample_size=len(subjects))[static]
    drawn[person] = range(len(drawn))
    models["rows"] = fit(folder / "rows", job, settings["eps"] - first, real.drop(columns=static), subjects)
    rows = generate(folder / "rows", ctx_data=drawn).astype({person: int})
    rows.merge(drawn, on=person).to_parquet(folder / "synthetic.parquet")
    spent = {
        "version": engine.__version__,
        "epsilon": round(sum(model["epsilon"] for model in models.values()), 2),
        "delta": sum(model["delta"] for model in models.values()),
        "models": models,
        "settings": settings,
        "cpu_seconds": round(time.process_time()),
    }
    (folder / "spent.json").write_text(json.dumps(spent))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

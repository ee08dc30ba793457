"""Step time of tapped models against an untapped one, and against a second forward pass."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

BACKENDS = {
    "tf-graph": "tensorflow",
    "tf-xla": "tensorflow",
    "tf-mirrored": "tensorflow",
    "jax": "jax",
    "torch": "torch",
}
# "twin" is a second untapped model, which shows the noise.
VARIANTS = ["twin", "statistics", "activations", "gradients", "second-pass"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=list(BACKENDS), default=list(BACKENDS))
    parser.add_argument("--models", nargs="+", choices=["mlp", "conv"], default=["mlp", "conv"])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--rounds", type=int, default=30, help="interleaved rounds (default 30)")
    parser.add_argument("--steps-per-execution", type=int, default=1)
    options = parser.parse_args()

    measure = Path(__file__).with_name("measure.py")
    for mode in options.modes:  # Keras fixes its backend at import.
        arguments = [mode, str(options.rounds), str(options.steps_per_execution)]
        arguments += [" ".join(options.variants), *options.models]
        settings = {"KERAS_BACKEND": BACKENDS[mode], "TF_CPP_MIN_LOG_LEVEL": "2"}
        if status := subprocess.call(
            [sys.executable, measure, *arguments], env={**os.environ, **settings}
        ):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())

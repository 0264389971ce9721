"""Check every torchvision classifier against torch's own ``FlopCounterMode``.

python -m benchmarks.features.torchvision
"""

from __future__ import annotations

import sys
import time
from typing import Any

import torch
import torchvision
from torch.utils.flop_counter import FlopCounterMode

from nas_surrogate.features import extract_features


def main() -> int:
    names = torchvision.models.list_models(torchvision.models)
    n_wrong = 0
    for name in names:
        options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        # RegNet reads tensor values while it is built.
        with torch.device("cpu" if name.startswith("regnet") else "meta"), ZeroInitialisation():
            model = torchvision.models.get_model(name, **options).to("meta").eval()
        shape = (3, 299, 299) if name == "inception_v3" else (3, 224, 224)
        start = time.process_time()
        features = extract_features(model, shape)
        ms = 1000 * (time.process_time() - start)
        with FlopCounterMode(display=False) as reference:
            model(torch.empty(1, *shape, device="meta"))
        is_right = (
            features.flops == reference.get_total_flops()
            and features.params == sum(p.numel() for p in model.parameters())
            and not features.uncounted
        )
        n_wrong += not is_right
        print(
            f"{name:20} {features.params:>12,} params {features.macs:>16,} MACs "
            f"depth {features.depth:3} {ms:5.0f} ms",
            "" if is_right else f"WRONG: {reference.get_total_flops() // 2} {features.uncounted}",
        )
    print(f"{len(names) - n_wrong} of {len(names)} agree")
    return int(n_wrong > 0)


class ZeroInitialisation(torch.overrides.TorchFunctionMode):
    """Fills weights with zeros: drawing them is most of the time to build a large model."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            with torch.no_grad():
                return (args[0] if args else kwargs["tensor"]).zero_()
        return func(*args, **kwargs)


if __name__ == "__main__":
    sys.exit(main())

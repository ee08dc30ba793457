"""The ways in which each unit could be quantized."""

from collections import defaultdict

from onnx_quant_prep.scheme import MODES, Backend, Mode, Plan, Scheme
from onnx_quant_prep.search.calibration import Calibration
from onnx_quant_prep.search.smoothing import Smoother
from onnx_quant_prep.sites import Site, Unit


class Fitter:
    """Turns a decision, a mode and an α, into a scheme."""

    def __init__(self, units: list[Unit], calibration: Calibration, backend: Backend) -> None:
        self._backend = backend
        readers: dict[object, list[Site]] = defaultdict(list)
        for unit in units:
            for site in (each for each in unit if each.kind != "table"):
                shares_input = site.kind == "matmul" and len(unit) == 1
                key = (site.input, str(site.input_permutation)) if shares_input else site.name
                readers[key].append(site)
        self._smoothers: dict[str, Smoother] = {}
        for sites in readers.values():
            smoother = Smoother(sites, calibration, backend)
            self._smoothers |= {site.name: smoother for site in sites}

    def scheme(self, site: Site, mode: Mode, alpha: float | None) -> Scheme:
        if site.kind == "table":
            return Scheme(mode)
        return self._smoothers[site.name].scheme(site, mode, alpha)

    def options(self, unit: Unit) -> list[Plan]:
        """One plan for the unit per mode, each at its best α."""
        modes = [self._modes(site) for site in unit]
        return [
            {
                site.name: self._fitted(site, own[min(position, len(own) - 1)], unit)
                for site, own in zip(unit, modes, strict=True)
            }
            for position in range(max(map(len, modes)))
        ]

    def _modes(self, site: Site) -> tuple[Mode, ...]:
        if site.keep_output_exact and self._backend.format == "integer":
            return ("dynamic",)
        return MODES[self._backend.format, site.kind]

    def _fitted(self, site: Site, mode: Mode, unit: Unit) -> Scheme:
        # Smoothing a shared weight for each of its inputs would store it many times.
        smooth = site.kind != "table" and sum(each.kind != "table" for each in unit) == 1
        alpha = self._smoothers[site.name].best_alpha(mode) if smooth else None
        return self.scheme(site, mode, alpha)

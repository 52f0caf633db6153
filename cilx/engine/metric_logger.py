"""`log_metric`, by which a method or an add-on records values of its own."""

from torch import Tensor, nn


class MetricLogger:
    _pending_metrics: dict[str, Tensor | float]

    def log_metric(self, name: str, value: Tensor | float) -> None:
        """Record a scalar: from a loss, as its mean per epoch; from a `Compute` stage, once."""
        vars(self).setdefault("_pending_metrics", {})[name] = value.detach() if isinstance(value, Tensor) else value


def find_metric_loggers(model: nn.Module) -> list[MetricLogger]:
    return [module for module in model.modules() if isinstance(module, MetricLogger)]


def pop_metrics(loggers: list[MetricLogger]) -> dict[str, Tensor | float]:
    return {name: value for logger in loggers for name, value in vars(logger).pop("_pending_metrics", {}).items()}

"""One Lightning callback that shows your real model graph in your tracker."""

__version__ = "0.0.0"

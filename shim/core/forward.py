"""Pickles of release 0.1.0 name these here. This file stays for ever."""

from shim.core.model.forward import Forward, Settings, _refuse_script

__all__ = ["Forward", "Settings", "_refuse_script"]

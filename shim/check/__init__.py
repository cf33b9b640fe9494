"""Is a training script safe in mixed precision? `check` runs its first steps at each level, beside float32.

plan.py decides which levels to try, and trial.py which runs a level needs. runner.py and processes.py start and stop
those. probe/ watches the script from inside, and writes the records of trace.py. compare.py lines runs up, symptoms.py
and overflows.py find what noise does not explain, and causes.py gives each a cause and a remedy. The result is in
report.py, which text.py and page.py show.
"""

from shim.check.plan import check
from shim.check.report import Report

__all__ = ["Report", "check"]

"""Messages about a script that runs, but does not train as its author thinks.

Each is a listener of the training loop. They read tensors and never write one, so taking them away changes no result.
"""

from shim.advice.long_skips import LongSkips
from shim.advice.lost_edits import LostEdits
from shim.advice.missed_grads import MissedGrads
from shim.advice.skip_messages import SkipMessages
from shim.advice.still_scaled import StillScaled
from shim.advice.wrong_backward import WrongBackward
from shim.core import events

LISTENERS = (SkipMessages(), LongSkips(), WrongBackward(), MissedGrads(), StillScaled(), LostEdits())
for listener in LISTENERS:
    events.add(listener)

"""Whether this process is ``shim run``, which only starts another, and so should not wait seconds for torch."""

import re
import sys

#: `orig_argv` has the word before "run": the console script's path, or the module that followed -m.
AS_LAUNCHER = sys.argv[1:2] == ["run"] and any(
    re.fullmatch(r"(.*[/\\]|-\w*m)?shim(\.exe)?", word) for word in sys.orig_argv[-len(sys.argv) :][:1]
)

"""tensord on a GPU."""

from functools import partial

import tensord as td

serve = partial(td.local, device="cuda")

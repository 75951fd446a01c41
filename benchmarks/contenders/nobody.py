"""No server, for cases that start their own."""

from contextlib import nullcontext

serve = nullcontext

"""A program made ready to run, any number of times and in any session of its tenant."""

import dataclasses
import math
from functools import cached_property

from tensord.ir.errors import ResourceExhaustedError
from tensord.ir.graph import Program
from tensord_server.engine import costs
from tensord_server.engine.interpreter import Interpreted
from tensord_server.engine.lanes import weights_of
from tensord_server.engine.plan import Plan
from tensord_server.engine.rationing import rationed
from tensord_server.engine.signature import Signature, signature_of
from tensord_server.engine.trial import Tier

_QUICK_WORK = 500_000
_QUICK_COPY_BYTES = 1 << 20
# The loops of a step that may pass the limit of work get this part of it, so that one which never
# ends is found out soon.
_RATION = 0.01


class Runnable:
    def __init__(self, program: Program, tenant: str) -> None:
        self.program, self.tenant = program, tenant
        self.plan = plan = Plan(program)
        self.parameter_bytes = sum(type_.nbytes for type_ in program.parameters)
        self.interpreted = None if plan.compiled_only else Interpreted(plan)
        self.large_inputs = {i for i in plan.used if plan.graph.sizes[i] > _QUICK_COPY_BYTES}
        self.work = costs.work(plan.graph)
        is_small = not plan.compiled_only and self.work <= _QUICK_WORK
        # Whether one call tells how long the next will take. A loop may stop early just once.
        self.is_steady = is_small or not plan.branches
        self.weights = [] if is_small else weights_of(plan)
        # How long each tier took last time.
        self.seconds: dict[Tier, float] = {
            "interpreter": 0.0 if is_small else math.inf,
            "compiled": math.inf,
        }
        # What runs in its place, once `within` has made it.
        self.substitute: Runnable | None = None

    @cached_property
    def signature(self) -> Signature:
        return signature_of(self.plan, self.tenant)

    def within(self, max_work: float) -> "Runnable":
        """Itself, or the same with loops that fail unless they stop early. Or it raises."""
        if self.work <= max_work:
            return self
        for steps in (10**6, 10**5, 10**4, 1000, 100) if self.plan.branches else ():
            graph = rationed(self.program.graph, steps)
            if costs.work(graph) <= _RATION * max_work:
                program = dataclasses.replace(self.program, graph=graph)
                self.substitute = Runnable(program, self.tenant)
                return self.substitute
        raise ResourceExhaustedError(
            f"the step may take {min(self.work, 10**300):.1e} operations, above the limit of "
            f"{max_work:.1e}; split it, or lower a loop's length or max_steps"
        )

"""What a check needs of the engine. A `Trial` joins its parts: a case, a subject, variants, `step` and `compare`."""

from gradspec._engine.compare.compare import Fixed, difference
from gradspec._engine.compare.errors import wrong_elements
from gradspec._engine.compare.form import Sides, require_same_form
from gradspec._engine.compare.peer import Peer
from gradspec._engine.compare.sensitivity import largest_gradient
from gradspec._engine.step.function import BackwardFunction, GraphFunction, GraphPass, ModuleFunction
from gradspec._engine.step.step import reseed
from gradspec._engine.trial import Trial

"""The one way to call a user's model and loss, to cut a batch, and to leave no trace of it. Internal."""

# ruff: noqa: F401
from backjac.model.batches import Data, Rows, rows_of, with_rows, without_repeats
from backjac.model.calls import Model, logits_in, moved_to, require_repeatable
from backjac.model.forward import Forward
from backjac.model.loss import Loss, Options
from backjac.model.parameters import Params, by_every_name, module_of
from backjac.model.snapshot import Snapshot
from backjac.model.state import Rerun, thawed
from backjac.model.tables import collated, is_table

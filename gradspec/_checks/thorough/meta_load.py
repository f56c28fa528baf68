"""`meta_load`: the way in which large models are loaded."""

from __future__ import annotations

from gradspec._checks.registry import register_check
from gradspec._checks.shared.facts import lacks_module
from gradspec._checks.shared.reach import made_on_meta, require_works_from_meta
from gradspec._core.errors import explaining, listed, must_work, within
from gradspec._engine import Trial
from gradspec._modules.attributes import registered_tensors, stored_state


@register_check("meta_load", group="thorough", devices="cpu", dtypes="one", weights="moved", lacks=lacks_module)
def check_meta_load(trial: Trial) -> None:
    """Construction on the meta device, `to_empty` and `load_state_dict` reproduce the outputs.

    Catches: a buffer that is not persistent, such as a table of frequencies, which nothing fills again.

    Message:

        made on the meta device, then loaded: output differs: worst at [0, 0], from meta nan, ordinary 0 (allowed
        3.4e-05; 20 of 20 elements)
        not in the state_dict, so never filled: scale

    Fix: Make it persistent, or compute it in forward.
    """
    module, ordinary = made_on_meta(trial)
    state = stored_state(ordinary)
    lost = [name for name in registered_tensors(module) if name not in state]
    hints = [f"not in the state_dict, so never filled: {listed(lost)}"] if lost else []
    with within("made on the meta device, then loaded"), explaining(*hints):
        with must_work("load_state_dict"):
            module.load_state_dict(state)
        require_works_from_meta(trial, module, ordinary)

"""The faults of torch and its back ends that the databases expose. docs/faults.md is generated from them."""

from modules_db.faults import compilers, deployment, eager, ranks, xla

FAULTS = {
    "Eager torch": eager.FAULTS,
    "TorchScript, torch.compile and export": compilers.FAULTS,
    "ONNX and AOTInductor": deployment.FAULTS,
    "Several ranks": ranks.FAULTS,
    "torch_xla": xla.FAULTS,
}
KNOWN_FAULTS = [rule for faults in FAULTS.values() for fault in faults for rule in fault.rules]

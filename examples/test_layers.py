"""The layers under pytest or unittest, with a test of one's own beside the built-in checks."""

import torch
from layers import entries

import gradspec

gradspec.instantiate_device_type_tests(gradspec.suite(entries), globals())


class TestLayers(gradspec.TestCase):
    @gradspec.modules(entries, allowed_dtypes=[torch.float32], train_eval_mode="eval_only")
    def test_zeros_give_zeros(self, device, dtype, module_info, training):
        for sample in module_info.module_inputs_func(module_info, device, dtype, False, training):
            built, call = sample.constructor_input, sample.forward_input
            module = module_info.module_cls(*built.args, **built.kwargs).to(device, dtype).train(training)
            output = module(torch.zeros_like(call.args[0]), *call.args[1:], **call.kwargs)
            self.assertEqual(output, torch.zeros_like(output))


gradspec.instantiate_device_type_tests(TestLayers, globals())

from shim.multi_tensor_apply import MultiTensorApply, multi_tensor_applier


def test_the_chunk_size_goes_first():
    assert multi_tensor_applier.available
    assert multi_tensor_applier(lambda *args: args, "flag", "lists", 1, 2) == (65536, "flag", "lists", 1, 2)
    assert MultiTensorApply(7)(lambda *args: args, "flag", "lists") == (7, "flag", "lists")

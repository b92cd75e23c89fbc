from lexidet.pipeline.execution import devices


def test_devices_are_counted_once_each():
    gpus = ["1 x NVIDIA H100 [a]", "1 x NVIDIA H100 [b]", "1 x NVIDIA H100 [a]"]
    assert devices.summarize_devices(["", "1 x CPU (2 cores) [c]", *gpus]) == ["2 x NVIDIA H100", "CPU (2 cores)"]
    assert devices.summarize_devices([*gpus, "8 x NVIDIA H100 [a]"]) == ["8 x NVIDIA H100"]
    assert len(devices.summarize_devices([devices.describe_device()] * 2)) == 1

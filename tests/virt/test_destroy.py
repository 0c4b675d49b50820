import pytest

from tools.bench import destroy


@pytest.mark.vm
def test_destroy_does_not_wait_for_a_long_command(lab):
    seconds, command = destroy.during_a_long_command(lab)
    assert command.charged_ms == pytest.approx(destroy.COMMAND_MS)
    assert command.interrupted
    # A wait that ignores QEMU holds `destroy` until libvirt resorts to SIGKILL, after 10 s or more.
    assert seconds < 9

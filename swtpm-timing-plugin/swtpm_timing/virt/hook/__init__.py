"""The hook's work for a VM that asks for a profile. A failure here stops the VM from starting.

At `prepare` it leaves the compiled settings for the wrapper to find. At `start`, when swtpm runs
and QEMU does not yet, it checks that the plugin has reported in. At `migrate`, on the destination,
it checks that the VM would get the profile that it has.

This runs twice in each start, and importing the whole package would take longer than the rest of
that start. So each step imports only what it needs, when it needs it.
"""

import os
from xml.etree.ElementTree import Element

from swtpm_timing.virt.domain import namespaces
from swtpm_timing.virt.layout import VmFiles


def run(operation: str, domain: Element) -> None:
    if not namespaces.our_elements(domain):
        return
    uuid = domain.findtext("uuid", "")
    files = VmFiles.system(uuid) if os.geteuid() == 0 else VmFiles.session(uuid)
    if operation == "prepare":
        from swtpm_timing.virt.hook.prepare import prepare

        prepare(domain, files)
    elif operation == "start":
        from swtpm_timing.virt.hook.start import start

        start(domain, files)
    else:
        from swtpm_timing.virt.hook.migration import check_arrival

        check_arrival(domain)

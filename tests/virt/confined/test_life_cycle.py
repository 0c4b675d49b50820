"""The Debian package's whole life on a host that enforces AppArmor or SELinux.

The tests of a host follow one another. `./run test -m nested_host` runs them.
"""

import json
import os
import re
from pathlib import Path

import pytest

from fixtures import confined_host
from fixtures.virsh import run, succeed
from swtpm_timing.guests import cache
from swtpm_timing.guests.ssh import CommandFailed

pytestmark = [pytest.mark.vm, pytest.mark.nested_host]

SOURCE = Path(__file__).parents[3]
ENVIRONMENT = "/usr/lib/swtpm-timing-env"
DATA = f"{ENVIRONMENT}/lib/python3*/site-packages/swtpm_timing/data/libvirt"
APT = "DEBIAN_FRONTEND=noninteractive apt-get -qq --no-install-recommends"
VM = """\
<domain type="qemu">
  <name>{}</name><memory unit="MiB">16</memory><os><type>hvm</type></os>
  <features><acpi/></features>
  <devices><tpm model="tpm-crb"><backend type="emulator" version="2.0"/></tpm></devices>
</domain>"""
EXTENSION = b"""
from swtpm_timing.extension import Extension

extension = Extension("2.0")

@extension.intercept(0x182)
def pcr_extend(tpm, command):
    tpm.generate("p256")
    return tpm.transmit(command)
"""
# Each takes away the one rule that lets libvirt run the wrapper, or the hook.
BREAK_THE_RULES = {
    "apparmor": f"sed -i.good /@WRAPPER@/d {DATA}/apparmor/vm.in",
    "selinux": f"sed -i.good '/allow daemon swtpm_timing_exec_t/d' {DATA}/selinux/*.in",
}
RESTORE_THE_RULES = f'for file in {DATA}/*/*.good; do mv "$file" "${{file%.good}}"; done'
# Everything that an installation could leave behind. libvirt keeps a profile for each defined VM.
LISTING = """
find /etc/libvirt /usr/local /var/lib/libvirt/swtpm /var/log/libvirt /var/log/swtpm | sort
find /run /var/log -maxdepth 1 -name '*swtpm*'
find /etc/apparmor.d -type f -exec md5sum {} + | sort
find /var/lib/selinux -name 'swtpm*'
grep -s swtpm /sys/kernel/security/apparmor/profiles
stat --format=%y /usr/bin/swtpm
"""


@pytest.fixture(scope="session")
def package():
    """The Debian package of this source tree, or the one that SWTPM_TIMING_DEB names."""
    if given := os.environ.get("SWTPM_TIMING_DEB"):
        return Path(given)

    def make(folder):
        succeed(run(SOURCE / "run", "package"))
        (built,) = (SOURCE / "build/deb").glob("swtpm-timing_*.deb")
        (folder / "package.deb").write_bytes(built.read_bytes())

    parts = ("debian", "profiles", "swtpm-timing-plugin")
    inputs = [cache.contents(SOURCE / part) for part in parts]
    return cache.entry("package", inputs, make, print) / "package.deb"


class Host:
    def __init__(self, guest, kind):
        self.run, self.guest, self.kind = guest.run, guest, kind
        self.module = kind.partition("-")[0]
        self.stock_label = None

    def refusal(self, command):
        with pytest.raises(CommandFailed) as failure:
            self.run(command)
        return failure.value.stderr

    def swtpm(self, vm):
        """Return whether the plugin is in a VM's swtpm, and that swtpm's label."""
        process = f"/proc/$(cat /run/libvirt/qemu/swtpm/*-{vm}-swtpm.pid)"
        label = self.run(f"cat {process}/attr/current").strip("\0\n")
        # What names the VM: its UUID, or its categories.
        label = re.sub(r"libvirt-\S+", "libvirt-UUID", re.sub(r":c\d+,c\d+$", ":cN,cN", label))
        return "libswtpm-timing" in self.run(f"cat {process}/maps"), label

    def assert_starts(self, vm, *, timed):
        """Timed or not, a swtpm must be confined as it was before the installation."""
        self.run(f"virsh start --paused {vm}")
        assert self.swtpm(vm) == (timed, self.stock_label)
        self.run(f"virsh destroy {vm}")

    def status(self, vm):
        return json.loads(self.run(f"swtpm-timing status {vm} --json"))[0]

    def wait_for(self, condition):
        self.run(f"until {condition}; do sleep 1; done")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(kind, marks=pytest.mark.xdist_group(kind)) for kind in confined_host.KINDS
    ],
)
def host(request, lab, package):
    with confined_host.booted(lab, request.param) as guest:
        guest.write("/var/tmp/package.deb", package.read_bytes())
        yield Host(guest, request.param)


def test_the_host_confines_swtpm(host):
    for name in ("plain", "myvm"):
        host.run("virsh define /dev/stdin", VM.format(name).encode())
    host.run("virsh start --paused plain")
    _, host.stock_label = host.swtpm("plain")
    host.run("virsh destroy plain")
    if host.module == "selinux":
        assert host.run("cat /sys/fs/selinux/enforce") == "1"
        assert host.stock_label == "system_u:system_r:svirt_t:s0:cN,cN"
    else:
        profile = "swtpm" if host.kind.endswith("profile") else "libvirt-UUID"
        assert host.stock_label == f"{profile} (enforce)"


def test_an_install_that_is_denied_names_the_denial_and_leaves_nothing(host):
    host.run(f"{APT} install /var/tmp/package.deb")
    host.run(BREAK_THE_RULES[host.module])
    before = host.run(LISTING)
    message = host.refusal("swtpm-timing libvirt install")
    host.run(RESTORE_THE_RULES)
    assert re.search(
        "(AppArmor's profile \\S+|SELinux) denied .*(exec|getattr).* of .*swtpm", message
    ), message
    assert "The host is as it was" in message
    assert set(host.run(LISTING).splitlines()) ^ set(before.splitlines()) == set()
    host.assert_starts("plain", timed=False)


def test_install_beside_a_running_vm(host):
    host.run("virsh start --paused plain")
    assert "Installed" in host.run("swtpm-timing libvirt install")
    host.run("virsh destroy plain")
    host.assert_starts("plain", timed=False)


def test_a_timed_vm_is_traced_changed_saved_and_restored(host):
    host.run("swtpm-timing attach myvm --profile infineon-slb9670 --trace")
    host.run("virsh start --paused myvm")
    assert host.swtpm("myvm") == (True, host.stock_label)
    host.wait_for("virsh dumpxml myvm | grep -q 'figures:running'")
    stall = "TPM2_SelfTest,stall_ms=600000"
    host.run(f"swtpm-timing attach myvm --live --profile infineon-slb9670-7.85 --fault {stall}")
    host.run("virsh resume myvm")
    # The firmware's second command now stalls, and only the save watcher can end that.
    host.wait_for("grep -q TPM2_Startup /var/log/swtpm-timing/*.jsonl")
    host.run("virsh suspend myvm; virsh managedsave myvm && virsh start --paused myvm")
    assert '"interrupted":"save"' in host.run("cat /var/log/swtpm-timing/*.previous.jsonl")
    host.run("systemctl restart libvirtd")
    assert host.status("myvm")["counters"]["profile"] == "infineon-slb9670-7.85"
    host.run("virsh destroy myvm")


def test_extensions(host):
    host.run("install -D -m 644 /dev/stdin /etc/swtpm-timing/extensions/keys.py", EXTENSION)
    host.run("swtpm-timing attach myvm --extension keys")
    host.run("virsh start --paused myvm")
    runner = host.status("myvm")["counters"]["runner_pid"]
    # It starts its worker once the extensions have loaded.
    host.wait_for(f"grep -qs '^PPid:.{runner}$' /proc/*/status || [ ! -e /proc/{runner}/exe ]")
    host.run("virsh resume myvm")
    host.wait_for("grep -q TPM2_PCR_Extend /var/log/swtpm-timing/*[0-9a-f].jsonl")
    assert "ecc_keygen_p256" in host.run("virsh suspend myvm; cat /var/log/swtpm-timing/*")
    label = {"apparmor": "swtpm-timing-extensions (enforce)", "selinux": ":svirt_t:"}[host.module]
    assert label in host.run(f"cat /proc/{runner}/attr/current")
    host.run("virsh destroy myvm; swtpm-timing detach myvm --force")
    host.run("swtpm-timing attach myvm --profile infineon-slb9670")


def test_doctor_names_a_denial_and_its_fix(host):
    host.run("swtpm-timing doctor")
    if host.module == "selinux":
        cause, fix = "chcon -t etc_t /usr/local/lib/swtpm-timing/*.so", "restorecon -R /usr/local"
        expected = (
            r"SELinux denied svirt_t .*libswtpm-timing.so \(etc_t\): run `swtpm-timing libvirt"
        )
    else:
        name = "usr.bin.swtpm" if host.kind.endswith("profile") else "abstractions/libvirt-qemu"
        edit = "cd /etc/apparmor.d; sed -i '{}' local/" + name + "; apparmor_parser -r usr.*bin.*"
        cause, fix = edit.format("/libswtpm-timing.so/s/^/#/"), edit.format('s/^#"/"/')
        expected = rf"denied \w+ \(r?m?\) of \S+libswtpm-timing.so: .*/local/{name}"
    host.run(cause)
    findings = json.loads(host.run("swtpm-timing doctor --json || true"))
    host.run(fix)
    (problem,) = (finding["problem"] for finding in findings if finding["problem"])
    assert re.search(expected, problem), problem


def test_run_works_or_says_what_to_allow(host):
    """swtpm's AppArmor profile lets it map no library from a home folder."""
    host.run(f"cp -a {ENVIRONMENT} /home/user/env && chown -R user: /home/user")
    host.run("ln -sf /usr/bin/python3 /home/user/env/bin/python")
    script = """
        cd; mkdir -p state; rm -f trace pid
        {} -m swtpm_timing run --profile infineon-slb9670 --trace trace -- swtpm socket --tpm2 \
            --tpmstate dir=state --server type=unixio,path=/tmp/tpm --daemon --pid file=$PWD/pid \
            --flags not-need-init,startup-clear
        until grep -q TPM2_Startup trace; do sleep 1; done; kill "$(cat pid)"
    """

    def as_user(python):
        host.guest.write("/var/tmp/script", script.format(python).encode())
        return "runuser --login user --command 'sh -e /var/tmp/script'"

    host.run(as_user(f"{ENVIRONMENT}/bin/python"))
    if host.kind.endswith("profile"):
        rule = re.search('".*" mr,', host.refusal(as_user("env/bin/python")))[0]
        host.run("cat >>/etc/apparmor.d/local/usr.bin.swtpm", rule.encode())
        host.run("apparmor_parser -r /etc/apparmor.d/usr.bin.swtpm")
    host.run(as_user("env/bin/python"))
    host.run("sed -i /home/d /etc/apparmor.d/local/usr.bin.swtpm || true")


def test_an_ordinary_user_needs_no_rule_for_exec(host):
    """It runs from the copy in a home folder that the test before has made."""
    script = """
        cd; mkdir -p own; exec="env/bin/python -m swtpm_timing exec --profile infineon-slb9670"
        $exec --tpm -- sh -c 'exec 3<>/dev/tpmrm0
            printf "\\200\\1\\0\\0\\0\\14\\0\\0\\1\\173\\0\\4" >&3
            head -c 16 <&3 >random'
        $exec -- swtpm socket --tpm2 --tpmstate dir=own --server type=unixio,path=own/data \
            --flags not-need-init,startup-clear --pid file=own/pid &
        until [ -S own/data ]; do sleep 1; done; sleep 5; kill "$(cat own/pid)"; wait $!
    """
    if host.kind.endswith("profile"):
        host.run("apparmor_parser -r /etc/apparmor.d/usr.bin.swtpm")
    host.guest.write("/var/tmp/script", script.encode())
    said = host.run("runuser --login user --command 'sh -e /var/tmp/script' 2>&1")
    assert "TPM2_GetRandom" in said
    assert "TPM2_Startup" in said


def test_a_reboot_starts_a_timed_vm(host):
    host.run("virsh autostart myvm")
    host.guest.reboot()
    host.wait_for("virsh domstate myvm | grep -q running")
    host.run("virsh suspend myvm")
    assert host.swtpm("myvm") == (True, host.stock_label)


def test_an_upgrade_under_a_running_vm(host):
    def upgrade(change):
        return host.run(
            f"""set -e; cd /var/tmp; rm -rf new; dpkg-deb --raw-extract package.deb new
            {change}; dpkg-deb -Znone --build new new.deb; dpkg --install new.deb 2>&1"""
        )

    wrapper = "new/usr/lib/*/lib/*/*/swtpm_timing/lib/wrapper"
    assert "The host is as it was" in upgrade(f"truncate --size=100 {wrapper}")
    host.assert_starts("plain", timed=False)
    assert "Updated" in upgrade(f"echo newer >>{wrapper}")
    host.run("dpkg --install /var/tmp/swtpm_*.deb")
    assert host.status("myvm")["live"]
    host.run("virsh destroy myvm")
    host.assert_starts("myvm", timed=True)


def test_removal(host):
    assert "myvm" in host.refusal("swtpm-timing libvirt uninstall")
    host.run(f"{APT} remove swtpm-timing")
    assert "broken or gone" in host.refusal("virsh start --paused myvm")
    host.assert_starts("plain", timed=False)
    host.run(f"{APT} purge swtpm-timing")
    host.assert_starts("myvm", timed=False)
    assert not re.search("swtpm.timing", host.run(LISTING).replace("/var/log/swtpm-timing", ""))
    assert not host.run("grep -rsl swtpm-timing /etc/apparmor.d || true")

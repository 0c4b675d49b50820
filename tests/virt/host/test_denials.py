from swtpm_timing.virt.host import probe

LOG = """\
[ 1.0] audit: type=1400 audit(90.000:1): apparmor="DENIED" operation="open" profile="swtpm" \
name="/run/swtpm-timing/old" pid=1 comm="swtpm" requested_mask="r" denied_mask="r"
[ 2.0] audit: type=1400 audit(100.500:2): apparmor="DENIED" operation="open" profile="libvirt-1" \
name="/etc/ssl/openssl.cnf" pid=2 comm="swtpm" requested_mask="r" denied_mask="r"
[ 2.1] audit: type=1400 audit(100.600:3): apparmor="DENIED" operation="file_mmap" profile="swtpm" \
name="/usr/local/lib/swtpm-timing/libswtpm-timing.so" comm="swtpm" denied_mask="m"
type=AVC msg=audit(101.000:4): avc:  denied  { execute open } for  pid=3 comm="rpc-libvirtd" \
name="swtpm-timing" scontext=system_u:system_r:virtd_t:s0-s0:c0.c1023 \
tcontext=system_u:object_r:virt_etc_rw_t:s0 tclass=file permissive=0
type=AVC msg=audit(101.100:5): avc:  denied  { read } for  pid=3 name="swtpm-timing" \
scontext=system_u:system_r:a_t:s0 tcontext=system_u:object_r:b_t:s0 tclass=file permissive=1
type=AVC msg=audit(101.200:6): avc:  denied  { read } for  pid=4 comm="cron" name="crontab" \
scontext=system_u:system_r:a_t:s0 tcontext=system_u:object_r:b_t:s0 tclass=file permissive=0
"""


def test_only_our_enforced_denials_since_the_start_are_named_with_their_fix():
    apparmor, selinux = probe.explained(LOG, 100.2)
    assert "denied file_mmap (m) of /usr/local/lib/swtpm-timing/libswtpm-timing.so" in apparmor
    assert "/etc/apparmor.d/local/usr.bin.swtpm" in apparmor
    assert "(allow virtd_t virt_etc_rw_t (file (execute open)))" in selinux
    assert probe.explained(LOG, 102) == []

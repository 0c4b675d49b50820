---
# The kernel's command line, which is built into the boot loader. With ima_policy=tcb, IMA measures
# all that root reads until systemd has loaded a narrower policy: so also systemd, and that policy.
measured_boot_kernel_arguments: >-
  root=/dev/vda rw rootflags=noatime console=ttyS0 quiet net.ifnames=0 ima_policy=tcb
  mitigations=off nokaslr norandmaps cryptomgr.notests init_on_alloc=0 audit=0 apparmor=0
  no_timer_check tsc=reliable

# Modules to load at each boot, beside those in the initrd.
measured_boot_modules: [dummy]

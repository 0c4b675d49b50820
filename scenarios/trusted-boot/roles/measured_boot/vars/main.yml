---
__measured_boot_init: /opt/measured-boot/init

__measured_boot_added_arguments: >-
  ima_policy=tcb init={{ __measured_boot_init }} modules_load={{ measured_boot_modules | join(',') }}

# A guest that booted through this loader has the added ones already.
__measured_boot_running_arguments: >-
  {{ (measured_boot_running.content | b64decode).split()
     | reject('match', 'BOOT_IMAGE=|initrd=|init=|ima_policy=|modules_load=') | join(' ') }}

# An image that is being built has no running kernel. These are as in vm-images/domain.xml.
__measured_boot_image_arguments: >-
  root=/dev/vda rw rootflags=noatime console=ttyS0 quiet net.ifnames=0 mitigations=off nokaslr
  norandmaps cryptomgr.notests init_on_alloc=0 audit=0 apparmor=0 no_timer_check tsc=reliable

---
# The kernel's command line, which is built into the boot loader. By default that of the running
# guest. The role adds what turns the measuring on.
measured_boot_kernel_arguments: >-
  {{ __measured_boot_image_arguments if ansible_connection == 'tree' else __measured_boot_running_arguments }}

# Modules to load in a measured boot, beside those in the initrd.
measured_boot_modules: [dummy]

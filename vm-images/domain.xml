<!-- The VM of every scenario. swtpm_timing.guests.domain fills in what is left empty. -->
<domain type="qemu" xmlns:qemu="http://libvirt.org/schemas/domain/qemu/1.0">
  <name/>
  <uuid/>
  <memory unit="MiB"/>
  <vcpu>1</vcpu>
  <os>
    <type arch="x86_64" machine="pc">hvm</type>
    <kernel/>
    <initrd/>
    <!-- Most of these spare an emulated CPU work that protects nothing in a throwaway guest.
         With norandmaps, QEMU reuses its translation of a program: a third of the start-up time. -->
    <cmdline>root=/dev/vda rw rootflags=noatime console=ttyS0 quiet net.ifnames=0 mitigations=off nokaslr norandmaps cryptomgr.notests init_on_alloc=0 audit=0 apparmor=0 no_timer_check tsc=reliable</cmdline>
  </os>
  <features>
    <acpi/>
  </features>
  <devices>
    <disk type="file" device="disk">
      <driver name="qemu" type="qcow2" cache="unsafe"/>
      <source/>
      <target dev="vda" bus="virtio"/>
    </disk>
    <controller type="usb" model="none"/>
    <serial type="file">
      <source append="on"/>
    </serial>
    <tpm model="tpm-tis">
      <backend type="emulator"/>
    </tpm>
    <!-- Without it Linux would draw entropy from the TPM, at times of its own choosing. -->
    <rng model="virtio">
      <backend model="random">/dev/urandom</backend>
    </rng>
    <memballoon model="none"/>
  </devices>
  <!-- The network cards: libvirt has no words for a user-mode network without a route out. -->
  <qemu:commandline/>
</domain>

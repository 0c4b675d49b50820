<domain type='qemu'>
  <name>sample</name>
  <uuid>5a3b1e0c-7d42-4c8e-9b61-0f2a6d9c4e17</uuid>
  <metadata>
    <tpm:timing xmlns:tpm="urn:swtpm-timing:1" profile="infineon-slb9670" seed="7" bus_ms="2.0" trace_mib="5">
      <tpm:fault command="TPM2_Sign" stall_ms="20" nth="2"/>
      <tpm:extension name="post-quantum"/>
    </tpm:timing>
  </metadata>
  <memory unit='KiB'>65536</memory>
  <currentMemory unit='KiB'>65536</currentMemory>
  <vcpu placement='static'>1</vcpu>
  <os>
    <type arch='x86_64' machine='pc-i440fx-7.2'>hvm</type>
    <boot dev='hd'/>
  </os>
  <features>
    <acpi/>
  </features>
  <cpu mode='custom' match='exact' check='none'>
    <model fallback='forbid'>qemu64</model>
  </cpu>
  <clock offset='utc'/>
  <on_poweroff>destroy</on_poweroff>
  <on_reboot>restart</on_reboot>
  <on_crash>destroy</on_crash>
  <devices>
    <emulator>/usr/bin/qemu-system-x86_64</emulator>
    <controller type='usb' index='0' model='none'/>
    <controller type='pci' index='0' model='pci-root'/>
    <input type='mouse' bus='ps2'/>
    <input type='keyboard' bus='ps2'/>
    <tpm model='tpm-tis'>
      <backend type='emulator' version='2.0'/>
    </tpm>
    <audio id='1' type='none'/>
    <memballoon model='none'/>
  </devices>
</domain>


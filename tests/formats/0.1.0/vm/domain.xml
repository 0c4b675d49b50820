<domain type='qemu' id='1'>
  <name>sample</name>
  <uuid>5a3b1e0c-7d42-4c8e-9b61-0f2a6d9c4e17</uuid>
  <metadata>
    <tpm:timing xmlns:tpm="urn:swtpm-timing:1" profile="infineon-slb9670" seed="7" bus_ms="2.0" trace_mib="5" persona="yes">
      <tpm:fault command="TPM2_Sign" stall_ms="20" nth="2"/>
      <tpm:extension name="post-quantum"/>
    </tpm:timing>
    <figures:running xmlns:figures="urn:timed-swtpm:figures:1" profile="infineon-slb9670" digest="sha256:c46e602f3e8e7e7eba94c265dc1ff8f9197819af428bdce572b296ef5f4460fb" persona_digest="sha256:acc6ec8c323eedbabc61695a29d57e6f961c82a6a1b4c4e622d91d533d95a817"/>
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
  <cpu mode='custom' match='exact' check='full'>
    <model fallback='forbid'>qemu64</model>
    <feature policy='require' name='hypervisor'/>
    <feature policy='require' name='lahf_lm'/>
  </cpu>
  <clock offset='utc'/>
  <on_poweroff>destroy</on_poweroff>
  <on_reboot>restart</on_reboot>
  <on_crash>destroy</on_crash>
  <devices>
    <emulator>/usr/bin/qemu-system-x86_64</emulator>
    <controller type='usb' index='0' model='none'>
      <alias name='usb'/>
    </controller>
    <controller type='pci' index='0' model='pci-root'>
      <alias name='pci.0'/>
    </controller>
    <input type='mouse' bus='ps2'>
      <alias name='input0'/>
    </input>
    <input type='keyboard' bus='ps2'>
      <alias name='input1'/>
    </input>
    <tpm model='tpm-tis'>
      <backend type='emulator' version='2.0'/>
      <alias name='tpm0'/>
    </tpm>
    <audio id='1' type='none'/>
    <memballoon model='none'/>
  </devices>
  <seclabel type='dynamic' model='dac' relabel='yes'>
    <label>+0:+0</label>
    <imagelabel>+0:+0</imagelabel>
  </seclabel>
</domain>


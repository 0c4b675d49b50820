<domain type='qemu'>
  <name>sample</name>
  <uuid>5ae02787-eb00-4c4d-aa2a-e9e709270e0c</uuid>
  <metadata>
    <tpm:timing xmlns:tpm="urn:swtpm-timing:1" profile="infineon-1.2-paper" seed="7" scale="0.5" mode="account" variance="worst" trace="yes">
      <tpm:fault command="TPM_Sign" stall_ms="20" nth="2"/>
      <tpm:fault command="TPM_Seal" answer="retry" probability="0.25"/>
      <tpm:extension name="oracle"/>
    </tpm:timing>
    <figures:running xmlns:figures="urn:timed-swtpm:figures:1" profile="infineon-1.2-paper" digest="sha256:ae3f3966232913a8eaa1b2951be30c91584ed37ed16749236a76901ad2e1d6a6"/>
  </metadata>
  <memory unit='KiB'>16384</memory>
  <currentMemory unit='KiB'>16384</currentMemory>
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
    <input type='mouse' bus='ps2'/>
    <tpm model='tpm-tis'>
      <backend type='emulator' version='1.2'/>
    </tpm>
    <memballoon model='virtio'>
      <address type='pci' domain='0x0000' bus='0x00' slot='0x02' function='0x0'/>
    </memballoon>
  </devices>
</domain>


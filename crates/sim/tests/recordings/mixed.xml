<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<!-- An invented node, with only the elements that gpu-sim reads. -->
<nvidia_smi_log>
  <driver_version>570.86</driver_version>
  <gpu id="00000000:00:1E.0">
    <product_name>NVIDIA GeForce RTX 4090</product_name>
    <product_brand>GeForce</product_brand>
    <product_architecture>Ada Lovelace</product_architecture>
    <uuid>GPU-aaaaaaaa-0000-0000-0000-00000000000a</uuid>
    <minor_number>2</minor_number>
    <pci><pci_bus_id>00000000:00:1E.0</pci_bus_id></pci>
    <fb_memory_usage><total>24564 MiB</total></fb_memory_usage>
    <mig_mode><current_mig>N/A</current_mig></mig_mode>
    <fabric><state>N/A</state></fabric>
  </gpu>
  <gpu id="00000000:4B:00.0">
    <product_name>NVIDIA A100 80GB PCIe</product_name>
    <product_brand>NVIDIA</product_brand>
    <product_architecture>Ampere</product_architecture>
    <uuid>GPU-aaaaaaaa-0000-0000-0000-00000000000b</uuid>
    <minor_number>0</minor_number>
    <pci><pci_bus_id>00000000:4B:00.0</pci_bus_id></pci>
    <fb_memory_usage><total>81920 MiB</total></fb_memory_usage>
    <mig_mode><current_mig>Enabled</current_mig><pending_mig>Enabled</pending_mig></mig_mode>
    <mig_devices>
      <mig_device>
        <gpu_instance_id>2</gpu_instance_id>
        <compute_instance_id>0</compute_instance_id>
        <device_attributes><shared><multiprocessor_count>14</multiprocessor_count></shared></device_attributes>
        <fb_memory_usage><total>40192 MiB</total></fb_memory_usage>
      </mig_device>
      <mig_device>
        <gpu_instance_id>2</gpu_instance_id>
        <compute_instance_id>1</compute_instance_id>
        <device_attributes><shared><multiprocessor_count>28</multiprocessor_count></shared></device_attributes>
        <fb_memory_usage><total>40192 MiB</total></fb_memory_usage>
      </mig_device>
      <mig_device>
        <gpu_instance_id>3</gpu_instance_id>
        <compute_instance_id>0</compute_instance_id>
        <device_attributes><shared><multiprocessor_count>14</multiprocessor_count></shared></device_attributes>
        <fb_memory_usage><total>19968 MiB</total></fb_memory_usage>
      </mig_device>
      <mig_device>
        <gpu_instance_id>9</gpu_instance_id>
        <compute_instance_id>0</compute_instance_id>
        <device_attributes><shared><multiprocessor_count>14</multiprocessor_count></shared></device_attributes>
        <fb_memory_usage><total>9728 MiB</total></fb_memory_usage>
      </mig_device>
    </mig_devices>
  </gpu>
  <gpu id="00000009:01:00.0">
    <product_name>NVIDIA H200</product_name>
    <product_brand>NVIDIA</product_brand>
    <product_architecture>Hopper</product_architecture>
    <uuid>GPU-aaaaaaaa-0000-0000-0000-00000000000c</uuid>
    <minor_number>1</minor_number>
    <pci><pci_bus_id>00000009:01:00.0</pci_bus_id></pci>
    <fb_memory_usage><total>143771 MiB</total></fb_memory_usage>
    <addressing_mode>ATS</addressing_mode>
    <mig_mode><current_mig>Disabled</current_mig><pending_mig>Disabled</pending_mig></mig_mode>
    <fabric>
      <state>Completed</state>
      <status>Success</status>
      <cliqueId>7</cliqueId>
      <clusterUuid>00000000-0000-0000-0000-0000000000ab</clusterUuid>
    </fabric>
  </gpu>
</nvidia_smi_log>

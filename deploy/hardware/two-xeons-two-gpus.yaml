# A machine to plan for without owning it:
#   numoe plan -m MODEL --hardware deploy/hardware/two-xeons-two-gpus.yaml
nodes:
  - {cores: 32, memory: 128GiB, bandwidth: 120GB/s, isa: amx}
  - {cores: 32, memory: 128GiB, bandwidth: 120GB/s, isa: amx}
gpus:  # memory is what is free, and link is the PCIe slot's bandwidth
  - {kind: cuda, memory: 32GiB, bandwidth: 1790GB/s, link: 50GB/s}
  - {kind: cuda, memory: 12GiB, bandwidth: 360GB/s}

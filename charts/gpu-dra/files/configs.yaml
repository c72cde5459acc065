# The opaque configs, from which templates/config-policy.yaml makes its CEL. The policy must accept whatever the plugin
# does, and tests/fixtures/configs.txt holds both to that.
#
# A rule has `fields`, `entries` (the rule of each value, with `keys`), `oneOf`, `whole` or `test` (CEL about VALUE).
# `or` is the rule for a value that is no object, and `also` has more tests of an object. A null field counts as missing.

parts:
  version: &version {required: true, oneOf: [resource.nvidia.com/v1beta1]}
  flag: &flag {test: type(VALUE) == bool, be: true or false}
  memory: &memory
    test: >-
      (type(VALUE) == string || type(VALUE) == int || type(VALUE) == double) && isQuantity(string(VALUE).trim()) &&
      quantity(string(VALUE).trim()).isGreaterThan(quantity('1048575'))
    be: a quantity of at least 1Mi, such as 10Gi
  strategy: &strategy {required: true, oneOf: [TimeSlicing, MPS]}
  mps: &mps
    fields:
      defaultActiveThreadPercentage: {whole: [0, 100]}
      defaultPinnedDeviceMemoryLimit: *memory
      defaultPerDevicePinnedMemoryLimit:
        keys: {pattern: "^((GPU|MIG)-[!-~]{1,64}|[+]?[0-9]+)$", be: "an index, or a UUID that starts with GPU- or MIG-"}
        entries: *memory
      multiUser: *flag
  onlyForMps: &onlyForMps
    field: mpsConfig
    test: VALUE.?strategy.orValue(null) != 'TimeSlicing' || VALUE.?mpsConfig.orValue(null) == null
    problem: does not go with the strategy TimeSlicing; remove it, or change the strategy
  onlyForTimeSlicing: &onlyForTimeSlicing
    field: timeSlicingConfig
    test: VALUE.?strategy.orValue(null) != 'MPS' || VALUE.?timeSlicingConfig.orValue(null) == null
    problem: does not go with the strategy MPS; remove it, or change the strategy
  clock: &clock
    or: {whole: [1, 100000]}
    fields:
      min: {required: true, whole: [1, 100000]}
      max: {required: true, whole: [1, 100000]}
    also:
      - test: >-
          ['min', 'max'].exists(end, type(VALUE[?end].orValue(null)) != int && type(VALUE[?end].orValue(null)) != double) ||
          double(VALUE.min) <= double(VALUE.max)
        problem: has a min above its max; swap them

gpu.nvidia.com:
  GpuConfig:
    fields:
      apiVersion: *version
      kind: {}
      sharing:
        fields:
          strategy: *strategy
          timeSlicingConfig:
            fields:
              interval: {oneOf: [Default, Short, Medium, Long]}
          mpsConfig: *mps
        also: [*onlyForMps, *onlyForTimeSlicing]
      powerLimitWatts: {whole: [1, 10000]}
      lockedClocks:
        fields: {graphicsMHz: *clock, memoryMHz: *clock}
  MigDeviceConfig:
    fields:
      apiVersion: *version
      kind: {}
      sharing:
        fields: {strategy: *strategy, mpsConfig: *mps}
        also: [*onlyForMps]
  ImexChannelConfig:
    fields:
      apiVersion: {required: true, oneOf: [resource.nvidia.com/v1beta1, gpu.nvidia.com/v1alpha1]}
      kind: {}
  VfioDeviceConfig:
    fields:
      apiVersion: *version
      kind: {}
      iommu:
        fields:
          backendPolicy: {oneOf: [LegacyOnly, PreferIommuFD, ""]}
          enableAPIDevice: *flag

compute-domain.nvidia.com:
  ComputeDomainChannelConfig:
    fields:
      apiVersion: *version
      kind: {}
      domainID:
        required: true
        test: type(VALUE) == string && VALUE.trim().size() <= 63 && VALUE.trim().matches('^[A-Za-z0-9]+(-[A-Za-z0-9]+)*$')
        be: the metadata.uid of a ComputeDomain
      allocationMode: {oneOf: [Single, All, ""]}
  # The Go driver's daemon pods have these until a migration ends.
  ComputeDomainDaemonConfig: {}

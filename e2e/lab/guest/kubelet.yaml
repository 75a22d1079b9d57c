apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# Only the lab's own network namespace can reach this kubelet.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
makeIPTablesUtilChains: false
# Spare the emulated CPUs, and let tests kill a container more than once.
localStorageCapacityIsolation: false
volumeStatsAggPeriod: -1s
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 2s}

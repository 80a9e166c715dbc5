apiVersion: fedfare.dev/v1alpha1
kind: FLJob
metadata:
  name: own-model
spec:
  data: {source: digits}
  clients: {count: 20, perRound: 5}
  model:
    factory: model.py:small_cnn
    args: {channels: 16}
  local: {epochs: 2, momentum: 0.9, learningRate: 0.02}
  stop: {rounds: 15}

apiVersion: fedfare.dev/v1alpha1
kind: FLJob
metadata:
  name: own-algorithm
spec:
  data: {source: digits}
  clients: {count: 20, perRound: 5, imbalance: 1}
  algorithm:
    factory: fednova.py:FedNova
  local: {epochs: 3, learningRate: 0.1}
  stop: {rounds: 30}

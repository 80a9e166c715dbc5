apiVersion: fedfare.dev/v1alpha1
kind: FLJob
metadata:
  name: digits
spec:
  data:
    source: digits      # Or mnist, or the path of your own table, arrays or images.
  clients:
    count: 20
    perRound: 5
    partition: iid      # Try dirichlet or shards, where each client sees only some labels.
  model:
    hidden: [200, 200]
  algorithm:
    name: fedavg
  local:
    epochs: 5
    batchSize: 10
    learningRate: 0.1
  stop:
    rounds: 40

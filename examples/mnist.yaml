# The two-layer network of McMahan et al. on 100 clients, until it reaches 97%.
apiVersion: fedfare.dev/v1alpha1
kind: FLJob
metadata:
  name: mnist
spec:
  data: {source: mnist}
  clients: {count: 100, perRound: 10}
  model: {hidden: [200, 200]}
  local: {batchSize: 10, learningRate: 0.1}
  stop: {rounds: 100, accuracy: 0.97}

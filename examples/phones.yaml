# Half a million phones that are slow, uneven and often away, and what they would cost for real.
apiVersion: fedfare.dev/v1alpha1
kind: FLJob
metadata:
  name: phones
spec:
  data: {source: digits}
  clients: {count: 500000, samples: 20, perRound: 100, partition: dirichlet}
  local: {epochs: 2, learningRate: 0.2}
  server: {optimizer: adam}
  simulation: {profile: phones, minReports: 80}
  stop: {rounds: 40}
  forecast: {}

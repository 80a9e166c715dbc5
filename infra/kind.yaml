kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: fedfare
# One node, since each node would hold its own copy of the images.
nodes:
  - role: control-plane

name: ap-south-1
date: 2026-12-25
region: ap-south-1
source: >-
  AWS list prices of 2026 (on demand, Linux), second-hand. Those marked † rest on one table or were
  not checked. A GPU is a g4dn.xlarge less an m5.xlarge, which has the same cores and memory.
units: {gbBytes: 1073741824, monthHours: 730}
prices:
  fargate-vcpu-hour: 0.04256
  fargate-gb-hour: 0.004655
  gpu-hour: 0.377
  s3-gb-month: 0.025 # AWS's price for the first 50 TB
  s3-put-1000: 0.005
  s3-get-1000: 0.0004
  egress-gb:
    - {upTo: 10240, price: 0.1093}
    - {upTo: 51200, price: 0.085}
    - {upTo: 153600, price: 0.082}
    - {price: 0.08}
  cdn-gb:
    - {upTo: 10240, price: 0.109}
    - {upTo: 51200, price: 0.085}
    - {upTo: 153600, price: 0.082}
    - {upTo: 512000, price: 0.08}
    - {upTo: 1048576, price: 0.078}
    - {upTo: 5242880, price: 0.075}
    - {price: 0.072}
  cdn-request-10000: 0.012
  load-balancer-hour: 0.0266
  load-balancer-gb: 0.008
  nat-hour: 0.056
  nat-gb: 0.056
  dns-zone-month: 0.50
  dns-query-1000000: 0.40
  ebs-gb-month: 0.0912
instances:
  c5.xlarge: {vcpu: 4, memoryGiB: 8, hour: 0.17}
  g4dn.xlarge: {vcpu: 4, memoryGiB: 16, gpus: 1, hour: 0.579}
  m4.xlarge: {vcpu: 4, memoryGiB: 16, hour: 0.21}
  m5.xlarge: {vcpu: 4, memoryGiB: 16, hour: 0.202}
  m6i.xlarge: {vcpu: 4, memoryGiB: 16, hour: 0.202}
  m7i.xlarge: {vcpu: 4, memoryGiB: 16, hour: 0.2121}
  t3.medium: {vcpu: 2, memoryGiB: 4, hour: 0.0448}
  t3.xlarge: {vcpu: 4, memoryGiB: 16, hour: 0.1792}
unchecked: [gpu-hour, g4dn.xlarge, m4.xlarge, load-balancer-hour, load-balancer-gb, nat-hour, nat-gb]

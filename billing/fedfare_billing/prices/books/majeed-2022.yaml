name: majeed-2022
date: 2022-02-03
source: >-
  Not prices: five constants fitted to the totals of Majeed et al., arXiv 2202.01529, section 5.
  The two centralized ones come from two points, so their fit is no evidence.
  What the paper gives no figure for is priced from us-east-1.
fitted: true
base: us-east-1
units: {gbBytes: 1000000000, monthHours: 730}
prices:
  flat-federated-month: 492.59
  flat-training-day: 16.43
  flat-model-gb: 0.154
  flat-centralized-month: 1367.30
  flat-sync-gb: 0.2002

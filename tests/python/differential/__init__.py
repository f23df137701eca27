"""A seeded differential test. Each seed draws one call, runs it inside poison, and compares it with float64.

A seed draws the same call and the same data on every device, all but the algorithm. A case waits for the GPU once, at
its end, so that many processes can share one.
"""

"""Matrix products."""

from .registry import aclnn

aclnn("Mm", "TTOc", lambda x, y, cube: x @ y)
aclnn("Matmul", "TTOc", lambda x, y, cube: x @ y)
aclnn("BatchMatMul", "TTOc", lambda x, y, cube: x @ y)
aclnn("Addmm", "TTTSSOc", lambda z, x, y, beta, alpha, cube: beta * z + alpha * (x @ y))

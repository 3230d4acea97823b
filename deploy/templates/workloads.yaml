{{ include "moorlb.workload" (list . "controller") }}
---
{{ include "moorlb.workload" (list . "agent") }}

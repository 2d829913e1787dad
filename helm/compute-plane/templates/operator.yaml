{{ include "operator" . }}

# How programs report a failed build and serve a request. See docs/causes.md.

# The exceptions of a failed build. The compiler's first error is added to their message.
builds:
  - /Ninja build failed|ninja exited with|Error building extension|Error compiling objects|^(CppCompileError|PTXASError|NoTritonConfigsError)\b/
  - /^CalledProcessError. Command '\['(\S*/)?(ninja|cmake|make|nvcc|hipcc|icpx|ptxas|[\w.-]*(cc|\+\+))'/

# The files of a server's request handlers. A `config` error that is logged there is one bad request.
handlers:
  - /(^|/)(starlette|fastapi|uvicorn/protocols)//
  - /entrypoints/(openai|pooling|anthropic)/\S*serving|srt/entrypoints/(openai|http_server)/

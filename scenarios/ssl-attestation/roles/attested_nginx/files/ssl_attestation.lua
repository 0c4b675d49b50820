-- Answers GET /attestation?nonce=HEX with the AIK's certificate, and a quote over the nonce and
-- over the channel binding of the TLS connection that the request came in on.
local ffi = require("ffi")
local get_request = require("resty.core.base").get_request

local AGENT = "unix:/run/ssl-attestation.sock"
local CERTIFICATE = "/run/ssl-attestation-aik.der"
local PCRS = "17" -- 23, in hex
local QUEUE_TIMEOUT_MS = 3600 * 1000 -- it is for the client to give up

-- RFC 9266
local LABEL, BINDING_BYTES = "EXPORTER-Channel-Binding", 32

-- Debian 12's Lua module has no call for the exporter, nor for the SSL object. These are the
-- first fields of nginx's request and connection, which lead to it.
assert(math.floor(ngx.config.nginx_version / 1000) == 1022, "this needs nginx 1.22")
ffi.cdef([[
    struct attested_connection {
        void *data, *read, *write;
        int fd;
        void *recv, *send, *recv_chain, *send_chain, *listening;
        int64_t sent;
        void *log, *pool;
        int type;
        void *sockaddr;
        uint32_t socklen;
        struct { size_t len; void *data; } addr_text;
        void *proxy_protocol;
        struct { void *connection; } *ssl;
    };
    struct attested_request {
        uint32_t signature;
        struct attested_connection *connection;
    };
    int SSL_export_keying_material(void *ssl, char *out, size_t size, const char *label,
        size_t label_size, const char *context, size_t context_size, int use_context);
]])

local function hex(bytes)
    return (bytes:gsub(".", function(byte) return ("%02x"):format(byte:byte()) end))
end

local function channel_binding()
    local ssl = ffi.cast("struct attested_request *", get_request()).connection.ssl
    assert(ssl ~= nil, "the connection has no TLS")
    local out = ffi.new("char[?]", BINDING_BYTES)
    local status =
        ffi.C.SSL_export_keying_material(ssl.connection, out, BINDING_BYTES, LABEL, #LABEL, "", 0, 1)
    assert(status == 1, "the TLS exporter failed")
    return ffi.string(out, BINDING_BYTES)
end

-- nginx serves other connections while this one waits for the TPM.
local function quote(nonce)
    local agent = ngx.socket.tcp()
    agent:settimeout(QUEUE_TIMEOUT_MS)
    assert(agent:connect(AGENT))
    assert(agent:send(("quote %s %s\n"):format(nonce, PCRS)))
    local reply = assert(agent:receive())
    agent:close()
    return assert(reply:match("^ok[ %x]+$"), reply)
end

local function certificate()
    local file = assert(io.open(CERTIFICATE, "rb"))
    local der = file:read("*a")
    file:close()
    return der
end

local function answer()
    local nonce = ngx.var.arg_nonce or ""
    if #nonce ~= 64 or nonce:find("%X") then
        return ngx.exit(ngx.HTTP_BAD_REQUEST)
    end
    local binding = hex(channel_binding())
    local body = ('{"certificate": "%s", "nonce": "%s", "binding": "%s", "quote": "%s"}\n'):format(
        ngx.encode_base64(certificate()), nonce, binding, quote(nonce .. binding))
    ngx.header.content_length = #body
    ngx.print(body)
end

return { answer = answer }

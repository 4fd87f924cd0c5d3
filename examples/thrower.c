/* An outside actor in C. Its black box throws a ball at a target, and the run learns how to throw.
 *
 *   apt install libzmq3-dev libmsgpack-dev libcjson-dev
 *   cc -O2 thrower.c -o thrower -lzmq -lmsgpackc -lcjson -lm
 *   repertory train magic-outside --out runs/throw --detach
 *   ./thrower runs/throw/connection.json
 *
 * It follows docs/protocol.md, outlives restarts of the run's roles, and ends once the run has long been silent.
 */
#include <cjson/cJSON.h>
#include <math.h>
#include <msgpack.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>
#include <zmq.h>

enum { THROWS = 64, TRIES = 12, TRY_MILLISECONDS = 5000 };

/* The context is the target's distance and the wind. The params are the angle and the speed. All are in [-1, 1]. */
static float throw_ball(const float context[2], const float params[2]) {
    double angle = M_PI / 4 + 0.4 * params[0], speed = 10 + 4 * params[1];
    double seconds = 2 * speed * sin(angle) / 9.81;
    double landing = (speed * cos(angle) + context[1]) * seconds;
    return (float)(-fabs(landing - (10 + 4 * context[0])) / 4);
}

typedef struct {
    const char *name, *dtype;
    const void *data;
    size_t bytes, rows, columns; /* `columns` is 0 for an array with one axis */
} Array;

typedef struct {
    const char *address;
    void *socket;
} Link;

static void *zmq;
static cJSON *access_file;
static char client[33];
static uint64_t last_id;
static msgpack_sbuffer header;
static msgpack_packer packer;
static msgpack_unpacked reply;
static zmq_msg_t reply_frames[2]; /* the header, which `reply` points into, and the first array */

static void fail(const char *what, const char *detail) {
    fprintf(stderr, "error: %s: %s\n", what, detail);
    exit(1);
}

static const char *setting(const char *key) {
    const char *value = cJSON_GetStringValue(cJSON_GetObjectItem(access_file, key));
    if (!value) fail("the connection file has no", key);
    return value;
}

static void reconnect(Link *link) {
    int linger = 0, timeout = TRY_MILLISECONDS;
    if (link->socket) zmq_close(link->socket);
    void *socket = link->socket = zmq_socket(zmq, ZMQ_DEALER);
    if (zmq_setsockopt(socket, ZMQ_LINGER, &linger, sizeof linger) ||
        zmq_setsockopt(socket, ZMQ_RCVTIMEO, &timeout, sizeof timeout) ||
        zmq_setsockopt(socket, ZMQ_CURVE_SERVERKEY, setting("server_key"), strlen(setting("server_key"))) ||
        zmq_setsockopt(socket, ZMQ_CURVE_PUBLICKEY, setting("public_key"), strlen(setting("public_key"))) ||
        zmq_setsockopt(socket, ZMQ_CURVE_SECRETKEY, setting("secret_key"), strlen(setting("secret_key"))) ||
        zmq_connect(socket, link->address))
        fail(link->address, zmq_strerror(zmq_errno()));
}

static void text(const char *string) { msgpack_pack_str_with_body(&packer, string, strlen(string)); }

/* A map's value for a key, or nil. */
static msgpack_object get(msgpack_object map, const char *key) {
    for (uint32_t i = 0; map.type == MSGPACK_OBJECT_MAP && i < map.via.map.size; i++) {
        msgpack_object_str name = map.via.map.ptr[i].key.via.str;
        if (name.size == strlen(key) && !memcmp(name.ptr, key, name.size)) return map.via.map.ptr[i].val;
    }
    return (msgpack_object){MSGPACK_OBJECT_NIL};
}

/* Starts a header. The caller then packs the body's `keys` pairs. */
static void begin(const char *instruction, size_t keys) {
    msgpack_sbuffer_clear(&header);
    msgpack_pack_map(&packer, 6);
    text("version"), msgpack_pack_int(&packer, 1);
    text("id"), msgpack_pack_uint64(&packer, ++last_id);
    text("client"), text(client);
    text("instruction"), text(instruction);
    text("body"), msgpack_pack_map(&packer, keys);
}

static int receive(void *socket) {
    if (zmq_msg_recv(&reply_frames[0], socket, 0) < 0) return 0;
    int more = zmq_msg_more(&reply_frames[0]);
    if (more) more = zmq_msg_recv(&reply_frames[1], socket, 0) >= 0 && zmq_msg_more(&reply_frames[1]);
    for (size_t size = sizeof more; more; zmq_getsockopt(socket, ZMQ_RCVMORE, &more, &size)) zmq_recv(socket, "", 0, 0);
    return msgpack_unpack_next(&reply, zmq_msg_data(&reply_frames[0]), zmq_msg_size(&reply_frames[0]), NULL) > 0;
}

/* Ends the header, and sends it unchanged until it is answered. Returns the reply's body. */
static msgpack_object call(Link *link, const Array *arrays, size_t count) {
    text("arrays"), msgpack_pack_array(&packer, count);
    for (const Array *array = arrays; array < arrays + count; array++) {
        msgpack_pack_map(&packer, 3);
        text("name"), text(array->name);
        text("dtype"), text(array->dtype);
        text("shape"), msgpack_pack_array(&packer, array->columns ? 2 : 1), msgpack_pack_uint64(&packer, array->rows);
        if (array->columns) msgpack_pack_uint64(&packer, array->columns);
    }
    for (int try = 0; try < TRIES; try++, reconnect(link)) {
        zmq_send(link->socket, header.data, header.size, count ? ZMQ_SNDMORE : 0);
        for (size_t i = 0; i < count; i++)
            zmq_send(link->socket, arrays[i].data, arrays[i].bytes, i + 1 < count ? ZMQ_SNDMORE : 0);
        if (!receive(link->socket)) continue;
        msgpack_object body = get(reply.data, "body");
        if (get(reply.data, "instruction").via.str.size == strlen("OK")) return body;
        msgpack_object_str message = get(body, "message").via.str;
        fail("refused", strndup(message.ptr, message.size));
    }
    printf("%s is silent, so the run has ended.\n", link->address);
    exit(0);
}

static int is_positive(msgpack_object number) {
    return number.type == MSGPACK_OBJECT_POSITIVE_INTEGER && number.via.u64 > 0;
}

static void open_access_file(const char *path) {
    char content[4096] = {0};
    FILE *file = fopen(path, "r");
    if (!file || !fread(content, 1, sizeof content - 1, file) || !(access_file = cJSON_Parse(content)))
        fail("cannot read", path);
    fclose(file);
}

int main(int argc, char **argv) {
    if (argc != 2) fail("usage", "thrower CONNECTION.json");
    open_access_file(argv[1]);
    unsigned long long name[2];
    if (getrandom(name, sizeof name, 0) != sizeof name) fail("getrandom", "too few bytes");
    snprintf(client, sizeof client, "%016llx%016llx", name[0], name[1]);
    srand48((long)name[0]);
    zmq = zmq_ctx_new();
    msgpack_packer_init(&packer, &header, msgpack_sbuffer_write);
    zmq_msg_init(&reply_frames[0]), zmq_msg_init(&reply_frames[1]);
    Link act = {setting("act"), NULL}, replay = {setting("replay"), NULL};
    reconnect(&act), reconnect(&replay);

    for (;;) {
        float context[THROWS][2], params[THROWS][2], value[THROWS], total = 0;
        for (int i = 0; i < THROWS; i++) context[i][0] = 2 * drand48() - 1, context[i][1] = 2 * drand48() - 1;

        begin("ACT", 0);
        Array observation = {"observation", "float32", context, sizeof context, THROWS, 2};
        int64_t version = (int64_t)get(call(&act, &observation, 1), "version").via.u64;
        if (zmq_msg_size(&reply_frames[1]) != sizeof params) fail("ACT", "the run's actions are not two numbers each");
        memcpy(params, zmq_msg_data(&reply_frames[1]), sizeof params);
        for (int i = 0; i < THROWS; i++) total += value[i] = throw_ball(context[i], params[i]);

        begin("ADD_TRAJECTORY_RESULT", 1);
        text("episodes"), msgpack_pack_array(&packer, 1), msgpack_pack_map(&packer, 2);
        text("return"), msgpack_pack_double(&packer, total / THROWS);
        text("length"), msgpack_pack_int(&packer, 1);
        call(&replay, NULL, 0);

        begin("ADD_EXPERIENCE", 1);
        text("table"), text("experience");
        Array chunk[] = {
            {"row/context", "float32", context, sizeof context, THROWS, 2},
            {"row/params", "float32", params, sizeof params, THROWS, 2},
            {"row/value", "float32", value, sizeof value, THROWS, 0},
            {"chunk/weights_version", "int64", &version, sizeof version, 1, 0},
        };
        msgpack_object credit = get(get(call(&replay, chunk, 4), "credit"), "experience");
        while (!is_positive(credit)) {
            usleep(10000);
            begin("STATUS", 1);
            text("brief"), msgpack_pack_true(&packer);
            credit = get(get(get(call(&replay, NULL, 0), "tables"), "experience"), "credit");
        }
    }
}

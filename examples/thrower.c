/* A simulator in C that runs its own loop. It throws balls at targets, and the run learns how to throw.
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
#include <zmq.h>

enum { THROWS = 10, TRIES = 24, TRY_MILLISECONDS = 5000 }; /* THROWS in an episode */

/* The context is the target's distance and the wind. The params are the angle and the speed. All are in [-1, 1]. */
static float throw_ball(const float context[2], const float params[2]) {
    double angle = M_PI / 4 + 0.4 * params[0], speed = 10 + 4 * params[1];
    double seconds = 2 * speed * sin(angle) / 9.81;
    double landing = (speed * cos(angle) + context[1]) * seconds;
    return (float)(-fabs(landing - (10 + 4 * context[0])) / 4);
}

static void *zmq, *dealer;
static cJSON *access_file;
static char client[33];
static uint64_t last_id;
static msgpack_sbuffer header;
static msgpack_packer packer;

static void fail(const char *what, const char *detail) {
    fprintf(stderr, "error: %s: %s\n", what, detail);
    exit(1);
}

static const char *setting(const char *key) {
    const char *value = cJSON_GetStringValue(cJSON_GetObjectItem(access_file, key));
    if (!value) fail("the connection file has no", key);
    return value;
}

static void reconnect(void) {
    int linger = 0, timeout = TRY_MILLISECONDS;
    if (dealer) zmq_close(dealer);
    dealer = zmq_socket(zmq, ZMQ_DEALER);
    if (zmq_setsockopt(dealer, ZMQ_LINGER, &linger, sizeof linger) ||
        zmq_setsockopt(dealer, ZMQ_RCVTIMEO, &timeout, sizeof timeout) ||
        zmq_setsockopt(dealer, ZMQ_CURVE_SERVERKEY, setting("server_key"), strlen(setting("server_key"))) ||
        zmq_setsockopt(dealer, ZMQ_CURVE_PUBLICKEY, setting("public_key"), strlen(setting("public_key"))) ||
        zmq_setsockopt(dealer, ZMQ_CURVE_SECRETKEY, setting("secret_key"), strlen(setting("secret_key"))) ||
        zmq_connect(dealer, setting("act")))
        fail(setting("act"), zmq_strerror(zmq_errno()));
}

static void text(const char *string) { msgpack_pack_str_with_body(&packer, string, strlen(string)); }

/* A map's value for a key, or nil. */
static msgpack_object get(msgpack_object map, const char *key) {
    for (uint32_t i = 0; map.type == MSGPACK_OBJECT_MAP && i < map.via.map.size; i++) {
        msgpack_object_str name = map.via.map.ptr[i].key.via.str;
        if (name.size == strlen(key) && !memcmp(name.ptr, key, name.size)) return map.via.map.ptr[i].val;
    }
    return (msgpack_object){.via.str = {0, NULL}};
}

/* Sends a STEP, unchanged, until it is answered. Unless `end` says how the episode ended, it then fills in `action`. */
static void step(int episode, int number, const float observation[2], float reward, const char *end, float action[2]) {
    msgpack_sbuffer_clear(&header);
    msgpack_pack_map(&packer, 5);
    text("version"), msgpack_pack_int(&packer, 1);
    text("id"), msgpack_pack_uint64(&packer, ++last_id);
    text("client"), text(client);
    text("instruction"), text("STEP");
    text("body"), msgpack_pack_map(&packer, 5);
    text("episode"), msgpack_pack_int(&packer, episode);
    text("step"), msgpack_pack_int(&packer, number);
    text("observation"), msgpack_pack_array(&packer, 2);
    msgpack_pack_float(&packer, observation[0]), msgpack_pack_float(&packer, observation[1]);
    text("reward"), msgpack_pack_float(&packer, reward);
    text("end"), text(end);
    for (int try = 0; try < TRIES; try++, reconnect()) {
        char bytes[4096];
        zmq_send(dealer, header.data, header.size, 0);
        if (zmq_recv(dealer, bytes, sizeof bytes, 0) < 0) continue;
        msgpack_unpacked reply = {0};
        if (msgpack_unpack_next(&reply, bytes, sizeof bytes, NULL) <= 0) fail("STEP", "the reply is no msgpack");
        msgpack_object_str refusal = get(get(reply.data, "body"), "message").via.str;
        if (refusal.size) fail("refused", strndup(refusal.ptr, refusal.size));
        msgpack_unpacked_destroy(&reply);
        if (!*end && zmq_recv(dealer, action, 2 * sizeof *action, 0) != 2 * sizeof *action)
            fail("STEP", "the run's actions are not two numbers each");
        return;
    }
    printf("%s is silent, so the run has ended.\n", setting("act"));
    exit(0);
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
    reconnect();

    for (int episode = 0;; episode++) {
        float params[2], reward = 0;
        for (int number = 0; number <= THROWS; number++) {
            float context[2] = {2 * drand48() - 1, 2 * drand48() - 1};
            step(episode, number, context, reward, number == THROWS ? "terminated" : "", params);
            reward = throw_ball(context, params);
        }
    }
}

// Preloaded into the engine, this stands between llama.cpp and ggml. The file that FAULT_FILE names says what
// goes wrong. It is read for each graph, so a test can switch a fault on while an engine is running.
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "ggml-rpc.h"

#define REAL(library, name) ((__typeof__(&name)) dlsym(dlopen(library, RTLD_NOW | RTLD_NOLOAD), #name))
#define BASE(name) REAL("libggml-base.so.1", name)

static int fault_is(const char * name) {
    char text[32] = "";
    FILE * file = fopen(getenv("FAULT_FILE"), "r");
    if (file) {
        fgets(text, sizeof text, file);
        fclose(file);
    }
    return !strcmp(text, name);
}

// Whether the graph multiplies by weights whose buffer has that word in its name.
static int uses_buffer(struct ggml_cgraph * graph, const char * word) {
    for (int index = 0; index < BASE(ggml_graph_n_nodes)(graph); index++) {
        struct ggml_tensor * node = BASE(ggml_graph_node)(graph, index);
        if (node->op == GGML_OP_MUL_MAT && node->src[0]->buffer
            && strstr(BASE(ggml_backend_buffer_name)(node->src[0]->buffer), word)) {
            return 1;
        }
    }
    return 0;
}

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t scheduler, struct ggml_cgraph * graph) {
    int repacked = uses_buffer(graph, "AMX") || uses_buffer(graph, "REPACK");
    if (fault_is("always") || (fault_is("repacked") && repacked) || (fault_is("gpu") && uses_buffer(graph, "RPC"))) {
        *(volatile int *) 0 = 0;
    }
    if (fault_is("assertion")) {
        BASE(ggml_abort)("/build/ggml/src/ops.cpp", 42, "GGML_ASSERT(rows > 0) failed");
    }
    if (fault_is("killed")) {
        raise(SIGKILL);  // as the system does when memory runs out
    }
    if (fault_is("wrong") && repacked) {
        for (int index = 0; index < BASE(ggml_graph_n_nodes)(graph); index++) {
            struct ggml_tensor * node = BASE(ggml_graph_node)(graph, index);
            if (node->op == GGML_OP_RMS_NORM) {
                *(float *) node->op_params = 1;  // its epsilon
            }
        }
    }
    return BASE(ggml_backend_sched_graph_compute_async)(scheduler, graph);
}

// With LOCAL_GPU, the RPC worker at that address counts as a GPU of this machine.
void ggml_time_init(void) {
    static int registered;
    if (getenv("LOCAL_GPU") && !registered++) {
        ggml_backend_reg_t worker = REAL("libggml-rpc.so.1", ggml_backend_rpc_add_server)(getenv("LOCAL_GPU"));
        REAL("libggml.so.1", ggml_backend_register)(worker);
    }
}

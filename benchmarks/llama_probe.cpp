// Shows what llama.cpp makes of a GGUF file, on one thread.
//
//     llama_probe FILE.gguf tokens    texts on stdin, each ended by a NUL -> a line of ids for each
//     llama_probe FILE.gguf stops     -> the ids that end a reply
//     llama_probe FILE.gguf logits    ids on stdin -> the fp32 logits after each

#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

namespace {

void require(bool condition, const char* failure) {
  if (condition) return;
  std::cerr << "llama_probe: " << failure << '\n';
  std::exit(1);
}

void print_tokens(const llama_vocab* vocabulary) {
  for (std::string text; std::getline(std::cin, text, '\0');) {
    std::vector<llama_token> ids(4 * text.size() + 8);
    const int count = llama_tokenize(vocabulary, text.data(), text.size(), ids.data(), ids.size(),
                                     /*add_special=*/true, /*parse_special=*/true);
    for (int at = 0; at < count; ++at) std::cout << ids[at] << ' ';
    std::cout << '\n';
  }
}

void print_stops(const llama_vocab* vocabulary) {
  for (llama_token id = 0; id < llama_vocab_n_tokens(vocabulary); ++id) {
    if (llama_vocab_is_eog(vocabulary, id)) std::cout << id << ' ';
  }
}

void write_logits(llama_model* model) {
  const std::vector<llama_token> ids(std::istream_iterator<llama_token>(std::cin), {});
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = ids.size();
  settings.n_threads = settings.n_threads_batch = 1;
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  settings.type_k = settings.type_v = GGML_TYPE_F32;
  llama_context* context = llama_init_from_model(model, settings);
  require(context, "there is no context");
  llama_batch_ext* batch = llama_batch_ext_init(context);
  const llama_pos count = ids.size();
  for (llama_pos at = 0; at < count; ++at) {
    llama_batch_ext_set_pos(batch, llama_batch_ext_add_token(batch, 0, ids[at]), &at);
    llama_batch_ext_set_output_logits(batch, at, true);
  }
  require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0, "the step failed");
  const int width = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (llama_pos at = 0; at < count; ++at) {
    std::fwrite(llama_get_logits_ith(context, at), sizeof(float), width, stdout);
  }
}

}  // namespace

int main(int argc, char** argv) {
  require(argc == 3, "its arguments are FILE.gguf tokens|stops|logits");
  const std::string task = argv[2];
  llama_backend_init();
  llama_model_params settings = llama_model_default_params();
  settings.vocab_only = task != "logits";
  llama_model* model = llama_model_load_from_file(argv[1], settings);
  require(model, "the model did not load");
  if (task == "logits") {
    write_logits(model);
  } else if (task == "stops") {
    print_stops(llama_model_get_vocab(model));
  } else {
    print_tokens(llama_model_get_vocab(model));
  }
}

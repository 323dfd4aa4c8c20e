int main(void) {
    int sum = missing + 1;
    return sum + also_missing;
}
